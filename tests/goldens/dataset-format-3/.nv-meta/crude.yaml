__module__: megatron.energon
__class__: CrudeWebdataset
subflavors:
  mtk_format: 3
