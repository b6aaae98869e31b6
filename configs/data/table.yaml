# A CSV, TSV, xlsx or Parquet file. A null reading setting is settled from the file.
defaults: [/adaptnet_columns@_here_, /adaptnet_table_files@_here_, _self_]
name: table
