"""Every family, by the name that programs call it. The same ones serve variables and priors."""

from pgmlang.families.beta import Beta
from pgmlang.families.binomial import Binomial
from pgmlang.families.cauchy import Cauchy
from pgmlang.families.dirichlet import Dirichlet
from pgmlang.families.exponential import Exponential
from pgmlang.families.family import Family
from pgmlang.families.gamma import Gamma
from pgmlang.families.lognormal import Lognormal
from pgmlang.families.negative_binomial import NegativeBinomial
from pgmlang.families.normal import Normal
from pgmlang.families.point import Point
from pgmlang.families.poisson import Poisson
from pgmlang.families.student_t import StudentT
from pgmlang.families.uniform import Uniform
from pgmlang.families.weibull import Weibull

_BY_SUPPORT = (
    (Normal, StudentT, Cauchy, Uniform),
    (Lognormal, Exponential, Gamma, Weibull),
    (Beta, Dirichlet),
    (Poisson, NegativeBinomial, Binomial),
    (Point,),
)
FAMILIES: dict[str, Family] = {family.name: family() for group in _BY_SUPPORT for family in group}


def families_for(support: str) -> list[Family]:
    """The first is that of a variable whose table is left out."""
    return [family for family in FAMILIES.values() if family.support == support]
