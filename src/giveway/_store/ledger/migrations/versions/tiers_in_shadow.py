"""The tier that shadow mode gave a pod. It may be null, so an older server can write on."""

from alembic import op
from sqlalchemy import Column, Text

revision = "ledger0008"
down_revision = "ledger0007"


def upgrade() -> None:
    op.add_column("runs", Column("shadow_tier", Text))
