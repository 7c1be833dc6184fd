"""Select, parse and recode the columns of a table."""
