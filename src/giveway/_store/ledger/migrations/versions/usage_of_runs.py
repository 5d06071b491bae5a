"""Each run's sweep, name and usage, for reports by job."""

import sqlalchemy as sa
from alembic import op

revision = "ledger0002"
down_revision = "ledger0001"

_BEGAN = "began "


def upgrade() -> None:
    for name in ("sweep", "name"):
        op.add_column("runs", sa.Column(name, sa.Text))
    for name in ("counted_from", "borrowed", "measured", "used"):
        op.add_column("runs", sa.Column(name, sa.Double))

    # What a run did before its source was first watched has never been counted.
    facts = sa.table("facts", sa.column("name", sa.Text), sa.column("value", sa.JSON))
    runs = sa.table("runs", sa.column("source"), sa.column("started_at"), sa.column("counted_from"))
    connection = op.get_bind()
    beginnings = sa.select(facts).where(facts.c.name.startswith(_BEGAN))
    for name, began in connection.execute(beginnings).all():
        earlier = (runs.c.source == name.removeprefix(_BEGAN), runs.c.started_at < began)
        connection.execute(runs.update().where(*earlier).values(counted_from=began))
