"""Why a request failed, in our own words.

obstore's text can quote signed URLs, headers and the server's reply, so none of it is passed on: it
is only searched for a cause.
"""

import os
import re
from http import HTTPStatus

INSTALL = "install kernelcache's `remote` extra"
NONE_FOUND = "no credentials were found in the environment or on this instance"

_DROPPED = {
    "connection refused": "the connection was refused",
    "connection reset": "the connection was reset",
    "connection closed": "the connection was closed",
    "incompletemessage": "the connection was closed",
    "incompletebody": "the connection was closed",
}
_LASTING = {
    "dns error": "its host name was not found",
    "certificate": "its TLS certificate was not accepted",
    "badscheme": "its address is plain http, which is not allowed here",
    "azure cli": "the Azure CLI gives no token; run `az login`",
    "content-length": "its reply has no valid length",
    "permission denied": "permission was denied",
    "no space left": "it has no space left",
    "read-only file system": "it is read-only",
    "not a directory": "it is not a folder",
}
_REFUSALS = {
    "redirect without location|authorizationheadermalformed|illegallocationconstraint": (
        "the bucket is in another region; set AWS_REGION"
    ),
    "expiredtoken|tokenrefreshrequired": "its credentials have expired; renew them",
    "invalidaccesskeyid": "it answered 403 Forbidden to an unknown key; check the credentials",
    "signaturedoesnotmatch": "it answered 403 Forbidden to a wrong key; check the credentials",
    "invalidtoken": "it does not know the session's token; check the credentials",
    "requesttimetooskewed": "it refuses the request's time; set this machine's clock",
    "allaccessdisabled|accountproblem|accountisdisabled": "its account is disabled",
    "authenticationfailed|invalidauthenticationinfo": (
        "it refuses the credentials as wrong or expired; renew them"
    ),
    r"authorization(failure|\w+mismatch)": (
        "it refuses these credentials or this network; check the role and the firewall"
    ),
}
_THROTTLED = re.compile("slowdown|serverbusy|toomanyrequests")
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS|STRING).*(?<!_FILE)")


class Unreachable(Exception):
    """A request failed. The text is safe to log.

    A refusal that names its cause has the `status` 401, since a 403 may mean a missing object.
    `passing` is `dropped`, `stalled`, `failing` or `throttled` if another try may succeed. `wait`
    is the seconds of quiet that the server has asked for.
    """

    def __init__(
        self, cause: str, status: int | None = None, passing: str = "", wait: float = 0
    ) -> None:
        super().__init__(cause)
        self.status, self.passing, self.wait = status, passing, wait


def of(error: BaseException, timeout: float) -> Unreachable:
    text = str(error).lower()
    for sign, cause in _REFUSALS.items():
        if re.search(sign, text):
            return Unreachable(cause, HTTPStatus.UNAUTHORIZED)
    match = re.search(r"(?:status(?: code)?:|http error) (\d{3})", text)
    if match:
        status = int(match[1])
        phrase = f" {HTTPStatus(status).phrase}" if status in list(HTTPStatus) else ""
        cause = f"it answered {status}{phrase}"
        if status == HTTPStatus.TOO_MANY_REQUESTS or (status == 503 and _THROTTLED.search(text)):
            return Unreachable(cause, status, "throttled")
        if status == HTTPStatus.REQUEST_TIMEOUT or (status >= 500 and status not in (501, 505)):
            return Unreachable(cause, status, "failing")
        return Unreachable(
            f"{cause}; check the credentials" if status in (401, 403) else cause, status
        )
    if "169.254.169.254" in text or "metadata.google.internal" in text:
        return Unreachable(NONE_FOUND)
    if re.search(r"timed ?out", text):
        return Unreachable(too_slow(timeout), None, "stalled")
    for sign, cause in (_DROPPED | _LASTING).items():
        if sign in text:
            return Unreachable(cause, None, "dropped" if sign in _DROPPED else "")
    return Unreachable(f"a request failed ({type(error).__name__})")


def of_opening(error: BaseException, *secrets: str | None) -> str:
    """For settings that obstore cannot use. No server has been asked."""
    text = re.sub(r'"[^"]*"', '"***"', scrubbed(str(error), *secrets))
    if "builder error" in text:
        text += "; if this machine has no certificate store, install one or set SSL_CERT_FILE"
    if "unknown variant" in text:
        text += f"; this kind of login needs google-auth, so {INSTALL}"
    return f"it cannot be opened: {text}"


def of_panic(prefix: str) -> str:
    """obstore panics at a value that cannot be part of a request."""
    cause = "a key holds a line break, or its endpoint is not a URL that starts with https://"
    names = [n for n, value in os.environ.items() if n.startswith(prefix) and "\n" in value]
    return f"{cause}; check {', '.join(sorted(names)) or f'the {prefix}* variables'}"


def too_slow(timeout: float) -> str:
    return f"it took longer than {timeout:g} s (remote_timeout, KERNELCACHE_REMOTE_TIMEOUT)"


def scrubbed(text: str, *secrets: str | None) -> str:
    """The first line, without these secrets, those of the environment, or a URL's password."""
    ours = (value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name))
    for secret in filter(None, [*ours, *secrets]):
        text = text.replace(secret, "***")
    return re.sub(r"://[^/\s]*@", "://", text.partition("\n")[0])
