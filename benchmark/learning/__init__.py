"""What a method is written against: Method, Task, fit and their parts."""
