"""Two orders both redeem a coupon that is good for one. Run it with pytest."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

FIXED = "FIXED" in os.environ


@dataclass
class Coupon:
    percent: int
    uses_left: int


class Shop:
    def __init__(self, prices: dict[str, int], coupons: dict[str, Coupon]) -> None:
        self.prices, self.coupons = prices, coupons
        self.takings = 0
        self.till = threading.Lock()
        self.redeeming: AbstractContextManager[object] = nullcontext()
        if FIXED:
            self.redeeming = threading.Lock()

    def total(self, items: list[str]) -> int:
        total = 0
        for item in items:
            total += self.prices[item]
        return total

    def is_valid(self, code: str) -> bool:
        coupon = self.coupons.get(code)
        return coupon is not None and coupon.uses_left > 0

    def redeem(self, code: str, amount: int) -> int:
        with self.redeeming:
            if not self.is_valid(code):
                return amount
            coupon = self.coupons[code]
            with self.till:
                coupon.uses_left -= 1
        return amount * (100 - coupon.percent) // 100

    def order(self, items: list[str], code: str) -> int:
        amount = self.redeem(code, self.total(items))
        with self.till:
            self.takings += amount
        return amount


def open_shop() -> Shop:
    return Shop({"tea": 300, "pot": 700}, {"HALF": Coupon(50, 1)})


def test_an_unknown_coupon_changes_nothing() -> None:
    assert open_shop().order(["tea"], "FREE") == 300


def test_the_till_misses_no_order() -> None:
    shop = open_shop()
    with ThreadPoolExecutor(3) as clerks:
        amounts = list(clerks.map(shop.order, [["tea"], ["pot"], ["tea", "pot"]], [""] * 3))
    assert shop.takings == sum(amounts)


def test_a_coupon_is_good_for_one_order() -> None:
    shop = open_shop()
    with ThreadPoolExecutor(3) as clerks:
        amounts = list(clerks.map(shop.order, [["tea", "pot"]] * 3, ["HALF"] * 3))
    assert sorted(amounts) == [500, 1000, 1000]
