"""The label graph, label lookup, and the alignment of two taxonomies."""
