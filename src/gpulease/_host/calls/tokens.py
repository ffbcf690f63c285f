"""Cutting shell text into words and operators."""

import re

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=", re.ASCII)
# A group before *+ or ++ is atomic, (?>...). Python before 3.11.5 loses its place in any other.
SUBSTITUTION = r"\$\((?>[^()]|\((?>[^()]|\([^()]*+\))*+\))*+\)|`[^`]*+`"
BRACED = r"\$\{(?>[^{}]|\{(?>[^{}]|\{[^{}]*+\})*+\})*+\}"

_QUOTED = rf'"(?>[^"\\$`]++|\\.|{SUBSTITUTION}|{BRACED}|[$`])*+"'
_WORD = rf"""(?>[^\s"'\\;&|<>()`$]++|\\.|'[^']*+'|{_QUOTED}|{SUBSTITUTION}|{BRACED}|\$)++"""
_REDIRECTION = r"(?:\d|&)?(?:>>|>[&|]?|<<<|<<-?|<&?)"
_TOKEN = re.compile(rf"#[^\n]*|(\w+\+?=\([^()]*+\)|{_REDIRECTION}|{_WORD}|&&|\|[|&]?|\(\)|[;&()\n])", re.DOTALL)
_HEREDOC = re.compile(r"""(?<!<)(<<-?[ \t]*["'\\]?([A-Za-z_]\w*)[^\n]*\n)(.*?)^[ \t]*\2$""", re.DOTALL | re.MULTILINE)
_OPERATORS = frozenset({"&&", "||", "|", "|&", "()", ";", "&", "(", ")", "\n"})


def tokens_of(text: str) -> list[str]:
    """Without comments and the bodies of heredocs."""
    text = text.replace("\\\n", "")
    return list(filter(None, _TOKEN.findall(_HEREDOC.sub(r"\1", text) if "<<" in text else text)))


def heredocs_in(text: str) -> list[str]:
    return [found[3] for found in _HEREDOC.finditer(text)] if "<<" in text else []


def is_operator(token: str) -> bool:
    return token in _OPERATORS


def is_redirection(token: str) -> bool:
    return token[-1] in "<>&|-" and bool(re.fullmatch(_REDIRECTION, token))
