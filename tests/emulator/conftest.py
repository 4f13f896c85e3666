import pytest

from . import casts, products


@pytest.fixture(scope="session")
def cast_program():
    with casts.build() as program:
        yield program


@pytest.fixture(scope="session")
def product_program():
    with products.build() as program:
        yield program
