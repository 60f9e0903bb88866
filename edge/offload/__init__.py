"""A node that makes its site's predictions itself."""
