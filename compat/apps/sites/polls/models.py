from django.db import models


class Book(models.Model):
    title = models.TextField()

    class Meta:
        db_table = "books"
