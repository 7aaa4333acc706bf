"""`mtk inspect`: one page that shows what a token table holds."""
