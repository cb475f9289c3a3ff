"""Parse one query, within limits."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sqlglot import Dialect, TokenType, exp
from sqlglot.errors import ParseError, TokenError
from sqlglot.tokens import Token  # type: ignore[attr-defined]

from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, refused

MOST_CHARACTERS, DEEPEST = 200_000, 24
_READS_A_TOKEN = 150
_DUCKDB = Dialect.get_or_raise("duckdb")
_FIRST = {TokenType.SELECT, TokenType.WITH, TokenType.FROM, TokenType.VALUES, TokenType.L_PAREN}
_OPENING = {TokenType.L_PAREN, TokenType.L_BRACKET, TokenType.L_BRACE, TokenType.CASE}
_CLOSING = {TokenType.R_PAREN, TokenType.R_BRACKET, TokenType.R_BRACE, TokenType.END}
_QUERIES = exp.Select, exp.SetOperation, exp.Subquery, exp.Values
_IN_PARTS = "Move parts of it into a WITH clause, or into views of their own."
_UNSEEN = re.compile(r"[\u200b-\u200d\u2060\ufeff‘’“”]")  # noqa: RUF001


def parsed(text: str) -> Syntax:
    if len(text) > MOST_CHARACTERS:
        raise MistakeError(
            f"the query has over {MOST_CHARACTERS:,} characters. "
            "Split it into several views, and keep long lists of values in a table."
        )
    tokens = _one_statement(_tokens(text))
    _check_tokens(tokens, text)
    try:
        [tree] = _DUCKDB.parser().parse(_Counted(_adjusted(tokens)), text)
    except ParseError as error:
        raise _syntax_mistake(error, tokens) from None
    if not isinstance(tree, _QUERIES):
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
        if kind == TokenType.VAR and (odd := _UNSEEN.search(token.text)):
            raise MistakeError(
                f"the character U+{ord(odd[0]):04X} is not SQL. Remove it, or type a plain quote instead.",
                token.start + odd.start(),
            )
        if kind == TokenType.NUMBER and touches and re.match(r"0[xXbB]\d|0[xX]\w", text[token.start :][:3]):
            raise refused("a number that is not decimal", token.start, "Write it in decimal digits")
        depth += (kind in _OPENING) - (kind in _CLOSING and depth > 0)
        if depth > DEEPEST:
            raise MistakeError(f"brackets and CASEs are nested over {DEEPEST} deep. {_IN_PARTS}", token.start)
    if tokens[0].token_type not in _FIRST:
        raise MistakeError(
            f"a view is one query, and this begins with `{tokens[0].text}`. Keep only its SELECT.",
            tokens[0].start,
        )


def _check_joins(tree: Syntax, tokens: Sequence[Token]) -> None:
    """The parser takes a JOIN without its ON for a cross join."""
    kinds, joins = Counter(each.token_type for each in tokens), list(tree.find_all(exp.Join))
    bare = [each for each in joins if not (each.args.get("on") or each.args.get("using") or each.method)]
    if bare and kinds[TokenType.JOIN] - kinds[TokenType.CROSS] > len(joins) - len(bare):
        place = next((each for each in bare if each.kind), bare[0])
        raise MistakeError("a JOIN lacks its ON. Add that, or write CROSS JOIN.", place)


def _adjusted(tokens: Sequence[Token]) -> list[Token]:
    """So that every release of sqlglot parses them alike."""
    found = []
    for token in tokens:
        place = token.line, token.col, token.start, token.end
        # A function keeps its name and its arguments as they were written.
        token.comments = ["sqlglot.anonymous"] if token.token_type == TokenType.R_PAREN else []
        if token.token_type == TokenType.MOD:  # Some releases bind it as loosely as `+`.
            slash = Token(TokenType.SLASH, "/", *place)
            found += [slash, Token(TokenType.NUMBER, "%", *place), slash]
        elif token.token_type == TokenType.NUMBER and found and found[-1].token_type == TokenType.DOT:
            found[-1] = Token(TokenType.NUMBER, f".{token.text}", *place)  # It would get a leading zero.
        else:
            found.append(token)
    return found


class _Counted(list[Token]):
    """The parser goes back to try other readings, and on some texts that would never end."""

    _reads = 0

    def __getitem__(self, at: Any) -> Any:
        self._reads += 1
        if self._reads > 20_000 + _READS_A_TOKEN * min(len(self), 5_000):
            raise MistakeError(
                f"the query can be read in too many ways. Give each JOIN its ON. {_IN_PARTS}",
                super().__getitem__(at if isinstance(at, int) and at < len(self) else 0).start,
            )
        return super().__getitem__(at)


def _syntax_mistake(error: ParseError, tokens: Sequence[Token]) -> MistakeError:
    first = error.errors[0] if error.errors else {}
    place = first.get("line"), first.get("col")
    token = next((each for each in tokens if (each.line, each.col) == place), tokens[-1])
    told = str(first.get("description"))
    hint = f" {told.rstrip('.')}." if told.startswith("Expect") and "<" not in told else ""
    return MistakeError(f"this is not valid SQL near `{token.text[:40]}`.{hint}", token.start)
