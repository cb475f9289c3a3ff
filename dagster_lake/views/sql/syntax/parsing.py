"""Parse one query, within limits."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from sqlglot import TokenType, exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ParseError, TokenError
from sqlglot.tokens import Token  # type: ignore[attr-defined]

from dagster_lake.views.sql.syntax.calls import QUERIES
from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, refused

MOST_CHARACTERS, DEEPEST = 200_000, 24
_NODES_A_TOKEN = 12
_DUCKDB = DuckDB()
_DUCKDB.INDEX_OFFSET = 0  # So that the parser leaves an index as it is.
_FIRST = {TokenType.SELECT, TokenType.WITH, TokenType.FROM, TokenType.VALUES, TokenType.L_PAREN}
_OPENING = {TokenType.L_PAREN, TokenType.L_BRACKET, TokenType.L_BRACE, TokenType.CASE}
_CLOSING = {TokenType.R_PAREN, TokenType.R_BRACKET, TokenType.R_BRACE, TokenType.END}
_CLAUSES = [TokenType[each] for each in ("WHERE", "GROUP_BY", "HAVING", "QUALIFY", "ORDER_BY")]
_COMBINING = TokenType.UNION, TokenType.INTERSECT, TokenType.EXCEPT
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\\": "\\", r"\'": "'", "''": "'"}
_IN_PARTS = "Move parts of it into a WITH clause, or into views of their own."
_OTHER_BASE = re.compile(r"0[xXbB]\d|0[xX]\w")
_RARE_OPERATOR = re.compile(r"!?~~|\^@")
_UNSEEN = re.compile(r"[\u200b-\u200d\u2060\ufeff‘’“”]")  # noqa: RUF001


def parsed(text: str) -> Syntax:
    if len(text) > MOST_CHARACTERS:
        raise MistakeError(
            f"the query has over {MOST_CHARACTERS:,} characters. "
            "Split it into several views, and keep long lists of values in a table."
        )
    tokens = _one_statement(_tokens(text))
    _check_tokens(tokens, text)
    _check_order(tokens)
    try:
        [tree] = _DUCKDB.parser().parse(_adjusted(tokens, text), text)
    except ParseError as error:
        raise _syntax_mistake(error, tokens) from None
    if not isinstance(tree, QUERIES):
        raise MistakeError(
            "a view is one query, and no other statement. Keep only its SELECT.", tokens[0].start
        )
    _check_joins(tree, tokens)
    for marker in [each for each in tree.find_all(exp.Literal) if each.is_number and each.name == "%"]:
        inner: Syntax = marker.parent
        if not isinstance(inner, exp.Div) or not isinstance(outer := inner.parent, exp.Div):
            raise MistakeError("this is not valid SQL near `%`.", marker)
        outer.replace(exp.Mod(this=inner.this, expression=outer.expression))
    return tree


def _tokens(text: str) -> list[Token]:
    tokenizer = _DUCKDB.tokenizer()
    try:
        return tokenizer.tokenize(text)
    except TokenError:
        end = tokenizer.tokens[-1].end + 1 if tokenizer.tokens else 0
        start = len(text) - len(text[end:].lstrip())
        raise MistakeError("a quote or a comment is not closed. Close it.", start) from None


def _one_statement(tokens: list[Token]) -> list[Token]:
    end = next((at for at, each in enumerate(tokens) if each.token_type == TokenType.SEMICOLON), len(tokens))
    if more := [each for each in tokens[end:] if each.token_type != TokenType.SEMICOLON]:
        raise MistakeError(
            "a view is one query, and here a second statement begins. Remove it.", more[0].start
        )
    if not end:
        raise MistakeError("there is no query. Write a SELECT.", 0)
    return tokens[:end]


def _check_tokens(tokens: Sequence[Token], text: str) -> None:
    depth = 0
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        kind, touches = token.token_type, following is not None and following.start == token.end + 1
        if kind == TokenType.BLOCK_START or text.startswith("{{", token.start):
            raise refused("Jinja", token.start, "Name a table by its asset key, as in `FROM sales.orders`")
        if kind != TokenType.STRING and (sign := _RARE_OPERATOR.match(text, token.start)):
            raise refused(f"the operator `{sign[0]}`", token.start, "Use LIKE, ILIKE or `starts_with`")
        if kind == TokenType.VAR and (odd := _UNSEEN.search(token.text)):
            raise MistakeError(
                f"the character U+{ord(odd[0]):04X} is not SQL. Remove it, or type a plain quote instead.",
                token.start + odd.start(),
            )
        if kind == TokenType.NUMBER and touches and _OTHER_BASE.match(text, token.start):
            raise refused("a number that is not decimal", token.start, "Write it in decimal digits")
        depth += (kind in _OPENING) - (kind in _CLOSING and depth > 0)
        if depth > DEEPEST:
            raise MistakeError(f"brackets and CASEs are nested over {DEEPEST} deep. {_IN_PARTS}", token.start)
    if tokens[0].token_type not in _FIRST:
        raise MistakeError(
            f"a view is one query, and this begins with `{tokens[0].text}`. Start it with SELECT.",
            tokens[0].start,
        )


def _check_order(tokens: Sequence[Token]) -> None:
    """The parser takes clauses in any order, and passes over what is left out between commas."""
    last = [0]
    for before, token in pairwise(tokens):
        kind = token.token_type
        if kind == TokenType.NUMBER and before.token_type == TokenType.LIMIT:
            last[-1] = len(_CLAUSES)
        is_misplaced = kind in _CLAUSES and _CLAUSES.index(kind) < last[-1]
        if is_misplaced or (kind == TokenType.COMMA and before.token_type in (kind, TokenType.L_PAREN)):
            raise MistakeError(f"`{token.text}` cannot stand here. Move or remove it.", token.start)
        if kind == TokenType.L_PAREN:
            last.append(0)
        elif kind == TokenType.R_PAREN and len(last) > 1:
            last.pop()
        elif kind in (*_CLAUSES, *_COMBINING):
            last[-1] = _CLAUSES.index(kind) if kind in _CLAUSES else 0


def _check_joins(tree: Syntax, tokens: Sequence[Token]) -> None:
    """The parser takes a JOIN without its ON for a cross join."""
    kinds, joins = Counter(each.token_type for each in tokens), list(tree.find_all(exp.Join))
    bare = [each for each in joins if not (each.args.get("on") or each.args.get("using") or each.method)]
    if bare and kinds[TokenType.JOIN] - kinds[TokenType.CROSS] > len(joins) - len(bare):
        place = next((each for each in bare if each.kind), bare[0])
        raise MistakeError("a JOIN lacks its ON. Add that, or write CROSS JOIN.", place)


def _adjusted(tokens: Sequence[Token], text: str) -> list[Token]:
    """So that every release of sqlglot parses them alike, and as DuckDB does."""
    found: list[Token] = []
    for token in tokens:
        kind, before = token.token_type, found[-1].token_type if found else None

        def made(*parts: tuple[TokenType, str], at: Token = token) -> list[Token]:
            return [Token(*each, at.line, at.col, at.start, at.end) for each in parts]

        if kind == TokenType.MOD:  # Some releases bind it as loosely as `+`.
            found += made((TokenType.SLASH, "/"), (TokenType.NUMBER, "%"), (TokenType.SLASH, "/"))
        elif (before, kind) == (TokenType.DOT, TokenType.NUMBER):  # It would get a leading zero.
            found[-1:] = made((kind, f".{token.text}"))
        elif (before, kind) == (TokenType.INTERVAL, TokenType.STRING) and re.search("[A-Za-z:]", token.text):
            cast = (kind, token.text), (TokenType.DCOLON, "::"), (TokenType.INTERVAL, "INTERVAL")
            found[-1:] = made(
                (TokenType.L_PAREN, "("), *cast, (TokenType.R_PAREN, ")")
            )  # Or it loses its end.
        elif (before, kind) == (TokenType.IN, TokenType.L_BRACKET):
            raise refused("IN before `[`", token.start, "Use round brackets, or `list_contains`")
        elif kind == TokenType.BYTE_STRING:
            found += made((TokenType.STRING, _unescaped(text[token.start : token.end + 1], token.start)))
        else:
            found.append(token)
    budget = _Budget(len(found))
    for token in found:  # A function keeps its name and its arguments as they were written.
        token.comments = ["sqlglot.anonymous"] if token.token_type == TokenType.R_PAREN else budget
    return found


def _unescaped(literal: str, offset: int) -> str:
    def character(escape: re.Match[str]) -> str:
        if escape[0] not in _ESCAPES:
            raise refused(f"the escape `{escape[0]}`", offset, "Use `chr`, or a text without the E")
        return _ESCAPES[escape[0]]

    return re.sub(r"\\.?|''", character, literal.partition("'")[2][:-1])


class _Budget(list[str]):
    """The parser goes back to try other readings, and on some texts that would never end.

    This stands for the comments of a token, which it looks at whenever it makes a node.
    """

    def __init__(self, tokens: int) -> None:
        self._left = 5_000 + _NODES_A_TOKEN * tokens

    def __bool__(self) -> bool:
        self._left -= 1
        if self._left < 0:
            raise MistakeError(f"the query can be read in too many ways. Give each JOIN its ON. {_IN_PARTS}")
        return False


def _syntax_mistake(error: ParseError, tokens: Sequence[Token]) -> MistakeError:
    first = error.errors[0] if error.errors else {}
    place = first.get("line"), first.get("col")
    token = next((each for each in tokens if (each.line, each.col) == place), tokens[-1])
    told = str(first.get("description"))
    hint = f" {told.rstrip('.')}." if told.startswith("Expect") and "<" not in told else ""
    return MistakeError(f"this is not valid SQL near `{token.text[:40]}`.{hint}", token.start)
