"""The quick build: fast kernels compiled against the stock wheel, as a small add-on wheel."""
