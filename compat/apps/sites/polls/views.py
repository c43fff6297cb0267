import json

from django.core.cache import cache
from django.http import JsonResponse
from django.urls import path

from .models import Book


def add(request):
    cache.incr("entries")
    return JsonResponse(Book.objects.create(title=json.loads(request.body)["name"]).id, safe=False)


async def read(request, number):
    return JsonResponse({"name": (await Book.objects.aget(id=number)).title})


urlpatterns = [path("entries", add), path("entries/<int:number>", read)]
