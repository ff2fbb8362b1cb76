"""The sizes past which a program is refused. docs/limits.md lists them for users."""

from pgmlang.errors import Error, Span

FILE_BYTES = 200_000_000  # of a program or a model, after decompression
MARKS = 5_000_000  # in a program: line ends, operators and the like
ERRORS = 1_000
WHOLE_CHARACTERS = 100_000_000  # of data that is read at once, as a pipe must be
ROW_CHARACTERS = 20_000_000  # of a data file that is read in pieces
WORKBOOK_BYTES = 2_000_000_000  # after decompression
COLUMNS = 100_000
NESTING = 500
OPERATIONS = 50_000  # in an expression that has a name
TEMPLATE_NESTING = 50
TEMPLATE_USES = 200_000
VARIABLES = 5_000_000
STATES = 1_000_000
ALL_STATES = 100_000_000  # summed over the variables
COMPONENTS = 1_000  # of a vector
SEARCHED_VARIABLES = 5_000
SEARCHED_STATES = 1_000
SEARCHED_WEIGHT = 100_000_000_000  # past it, rounding blurs the differences between scores
DRAWN = 20_000  # nodes and edges
THREADS = 256
AXES = 30
ELEMENTS = 20_000_000  # of one array, one `for`, one written table or one statement's edges
STATEMENT_CELLS = 100_000_000  # of all the tables that one statement computes


def require(amount: float, limit: int, what: str, span: Span | None, hint: str | None = None) -> None:
    if amount > limit:
        amount_text = f"{int(amount):,}" if amount < 1e18 else "over 10^18"
        raise Error(f"this makes {amount_text} {what}, past the limit of {limit:,}", span, hint or "make it smaller")


JOINT_ERRORS = 2000  # fitted numbers whose standard errors depend on one another
