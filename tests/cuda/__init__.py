"""What only a real GPU can show. Other files have cases for it too, marked `cuda`."""
