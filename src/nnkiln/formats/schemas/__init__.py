"""The file formats as data. A test holds these tables against the formats' own generated code."""
