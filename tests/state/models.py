"""What a table should hold, worked out naively. Rows are dicts, under their columns' first names."""

from dataclasses import dataclass, field

SHOPS = ["a", "b"]


def key(row):
    return row["id"], row["zone"]


@dataclass
class Appends:
    rows: list = field(default_factory=list)

    def take(self, events):
        self.rows += events

    def clear(self, shop=None):
        self.rows = [row for row in self.rows if shop not in (None, row["shop"])]

    def edit(self, chosen, values):
        for row in filter(chosen, self.rows):
            row.update(values)

    def remove(self, chosen):
        self.rows = [row for row in self.rows if not chosen(row)]

    def overwrite(self, kept, shop):
        rows = [row for row in self.rows if shop in (None, row["shop"]) and kept(row)]
        self.clear(shop)
        self.rows += rows

    def notes(self):
        """Those that a state file may hold."""
        return set()


@dataclass
class Merges(Appends):
    is_by_shop: bool = False
    deletes: list = field(default_factory=list)

    def take(self, events):
        for event in {key(each): each for each in sorted(events, key=lambda each: each["seq"])}.values():
            stored = [row for row in self.rows if key(row) == key(event)]
            rivals = stored or [each for each in self.deletes if key(each) == key(event)]
            wins = all(each["seq"] <= event["seq"] for each in rivals)
            if wins:
                self.remove(stored.__contains__)
                self.rows += [] if event["op"] == "D" else [event]
            if event["op"] == "D" and (wins or self.is_by_shop):
                self.deletes.append(event)

    def clear(self, shop=None):
        super().clear(shop)
        if shop is None or self.is_by_shop:
            self.deletes = [each for each in self.deletes if shop not in (None, each["shop"])]


@dataclass
class History(Appends):
    """Keeps every event for good, and edits the events along with the rows."""

    events: list = field(default_factory=list)

    def take(self, events):
        for each in {key(event) for event in events}:
            rows = sorted((row for row in self.rows if key(row) == each), key=lambda row: row["valid_from"])
            ends = {row["valid_to"] for row in rows} - {None, *(row["valid_from"] for row in rows)}
            by_time = {end: {**rows[0], "seq": end, "op": "D"} for end in ends}
            by_time |= {event["seq"]: event for event in [*self.events, *events] if key(event) == each}
            cuts = {
                row["valid_from"]
                for earlier in rows
                for row in rows
                if earlier["valid_to"] == row["valid_from"] and _tracked(earlier) == _tracked(row)
            }
            ordered = [by_time[time] for time in sorted(by_time)]
            self.events = [event for event in self.events if key(event) != each] + ordered
            self.rows = [row for row in self.rows if key(row) != each] + _versions(ordered, cuts)

    def clear(self, shop=None):
        self.rows, self.events = [], []

    def edit(self, chosen, values):
        for event in self._events_of(chosen):
            event.update(values)
        super().edit(chosen, values)

    def remove(self, chosen):
        gone = self._events_of(chosen)
        self.events = [event for event in self.events if event not in gone]
        super().remove(chosen)

    def overwrite(self, kept, shop):
        self.remove(lambda row: shop in (None, row["shop"]) and not kept(row))
        if shop is None:  # Only the rows are left, each of which tells its first and last event.
            self.events = [{**row, "seq": row[name]} for row in self.rows for name in ("valid_from", "seq")]
        for row in (row for row in self.rows if row["shop"] == shop):  # As an update of all their columns.
            for event in self._events_of(row.__eq__):
                event.update(row, seq=event["seq"])

    def notes(self):
        return {event["note"] for event in self.events if event["op"] != "D"}

    def _events_of(self, chosen):
        return [
            event
            for row in filter(chosen, self.rows)
            for event in self.events
            if key(event) == key(row) and row["valid_from"] <= event["seq"] < (row["valid_to"] or 10**9)
        ]


def _tracked(row):
    return row["v"], row["w"]


def _versions(events, cuts):
    rows, current = [], None
    for event in events:
        if (
            current
            and event["op"] != "D"
            and _tracked(event) == _tracked(current)
            and event["seq"] not in cuts
        ):
            current.update(event, valid_from=current["valid_from"], valid_to=None)
            continue
        if current:
            current["valid_to"] = event["seq"]
        current = None if event["op"] == "D" else {**event, "valid_from": event["seq"], "valid_to": None}
        rows += [current] if current else []
    return rows
