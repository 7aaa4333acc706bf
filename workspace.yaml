load_from:
  - python_module: mtk_assets.definitions
