"""Lists of pictures to make: prompt files, tables and folders, and the files that they give."""
