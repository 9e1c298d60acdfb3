"""LongCat-Flash and its MTP drafter."""
