"""This module reads the file of `sacctmgr dump` into the rows that `sacctmgr show` would print."""

import re

from giveway._protocol.quoting import quoted

Row = dict[str, str]
"""One association or QOS, by column."""

DUMP_LINE = re.compile(r"(Cluster|Parent|Account|User|QOS) +- +", re.IGNORECASE)
_NAME = re.compile(r"""'[^']*'|"[^"]*"|[^:'"]+""")
# The colon of a type, as in gres/gpu:a100=4, is not quoted and begins no new setting.
_SETTING = re.compile(r""" *: *(\w+)=('[^']*'|"[^"]*"|(?:gres/[\w.-]++:|[^:'"])*+)""")
_COLUMNS = {
    "fairshare": "Share",
    "share": "Share",
    "grptres": "GrpTRES",
    "grpjobs": "GrpJobs",
    "qos": "QOS",
    "qoslevel": "QOS",
    "defaultqos": "Def QOS",
    "description": "Descr",
    "maxtresperaccount": "MaxTRESPA",
    "maxwalldurationperjob": "MaxWall",
}
_SECONDS_PER_UNIT = {"MaxWall": 60, "GraceTime": 1, "PreemptExemptTime": 1}
_SHARE_OF_PARENT = "2147483647"


class Dump:
    """A dump states only what is set on each association, so this fills in what they inherit."""

    def __init__(self) -> None:
        self.associations: list[Row] = []
        self.qos: list[Row] = []
        self._accounts: dict[str, Row] = {}
        self._cluster = ""
        self._parent = "root"

    def add(self, line: str) -> None:
        """Read a line that DUMP_LINE matches. Raises ValueError."""
        kind, name, row = _parse(line)
        if kind == "qos":
            self.qos.append({"Name": name, "Priority": "0"} | row)
        elif kind == "parent":
            self._parent = name.lower()
        elif kind == "cluster":
            self._cluster = name
            self._add_association(row | {"Account": "root"}, {})
        elif kind == "account":
            row |= {"Account": name.lower(), "ParentName": self._parent}
            # Slurm fills these in if the admin does not.
            for column in ("Descr", "Organization"):
                if row.get(column) in (name, self._parent):
                    del row[column]
            self._add_association(row, self._accounts.get(self._parent, {}))
        else:
            row |= {"Account": self._parent, "User": name}
            self._add_association(row, self._accounts.get(self._parent, {}))

    def _add_association(self, row: Row, parent: Row) -> None:
        row["Cluster"] = self._cluster
        row["QOS"] = _inherited_qos(parent.get("QOS", ""), row.get("QOS", ""))
        row.setdefault("Def QOS", parent.get("Def QOS", ""))
        if row.get("Share") == _SHARE_OF_PARENT:
            row["Share"] = "parent"
        if "User" not in row:
            row.setdefault("ParentName", "")
            self._accounts[row["Account"]] = row
        self.associations.append(row)


def _parse(line: str) -> tuple[str, str, Row]:
    """Return a line's kind, its name and its settings."""
    kind, rest = DUMP_LINE.split(line, maxsplit=1)[1:]
    name = _NAME.match(rest)
    end = name.end() if name else 0
    row = {}
    while setting := _SETTING.match(rest, end):
        end = setting.end()
        column = _COLUMNS.get(setting[1].lower(), setting[1])
        value = setting[2].strip("'\" ")
        if column in _SECONDS_PER_UNIT and re.fullmatch("[0-9]{1,10}", value):
            minutes, seconds = divmod(int(value) * _SECONDS_PER_UNIT[column], 60)
            value = f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
        row[column] = value
    if not name or rest[end:].strip(": "):
        raise ValueError(f"this line of 'sacctmgr dump' cannot be read at {quoted(rest[end:])}.")
    return kind.lower(), name[0].strip("'\" "), row


def _inherited_qos(of_parent: str, own: str) -> str:
    """Return an association's QOS. Its own list replaces its parent's, or has only + and -."""
    changes = list(filter(None, own.split(",")))
    names = {name for name in changes if name[0] not in "+-"} or set(of_parent.split(","))
    names |= {name[1:] for name in changes if name[0] == "+"}
    names -= {name[1:] for name in changes if name[0] == "-"}
    return ",".join(sorted(filter(None, names)))
