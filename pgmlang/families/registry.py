"""Every family, by the name that programs call it. The same ones serve variables and priors."""

from pgmlang.families.beta import Beta
from pgmlang.families.dirichlet import Dirichlet
from pgmlang.families.family import Family
from pgmlang.families.normal import Normal
from pgmlang.families.poisson import Poisson

FAMILIES: dict[str, Family] = {family.name: family for family in (Normal(), Beta(), Dirichlet(), Poisson())}


def families_for(support: str) -> list[Family]:
    """The first is that of a variable whose table is left out."""
    return [family for family in FAMILIES.values() if family.support == support]
