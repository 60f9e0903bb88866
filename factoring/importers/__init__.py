"""Reading each library's models into a form that no library owns."""
