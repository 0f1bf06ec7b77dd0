"""The console's single sign-on, and the page on which a person manages their own sessions."""
