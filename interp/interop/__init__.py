"""Other people's tools. Each is imported only by the module that speaks to it, and only when that is used."""
