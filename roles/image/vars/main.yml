---
flodl_baking: true # a builder need not be a host of the file
