"""Creating and upgrading tables, safely beside other processes that do the same."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from optuna.storages import RDBStorage
from sqlalchemy import StaticPool

from autotune.cache import schema
from autotune.cache.database import Database


def migrate(database: Database) -> None:
    """Our version is written last, so wherever it stands, Optuna's tables are whole too."""
    config = Config()
    folder = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    with database.alone() as connection:
        with connection.begin():
            if database.revision(connection) == schema.REVISION:
                return
        # Optuna commits as it goes, so it must use the connection that holds the lock.
        holder = connection.connection.dbapi_connection
        RDBStorage(
            database.location.url.render_as_string(hide_password=False),
            engine_kwargs={"poolclass": StaticPool, "creator": lambda: holder},
            skip_compatibility_check=True,
        )
        with connection.begin():
            database.start_writing(connection)
            config.attributes["connection"] = connection
            command.upgrade(config, schema.REVISION)
