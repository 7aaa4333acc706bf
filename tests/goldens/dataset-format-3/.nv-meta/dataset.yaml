sample_type:
  __module__: megatron.energon
  __class__: TextSample
field_map:
  text: txt.gz
