"""Drafted schemas, against the keys and links that the databases' makers document."""

import re

import pandas as pd
import pytest
import yaml

import distgp
from distgp.errors import InputError
from tests import shop

PLAYER, TEAM = "playerID>People", "yearID,teamID>Teams"
RACE, DRIVER, MAKER = "raceId>races", "driverId>drivers", "constructorId>constructors"
DATABASES = {
    "relational/lahman": {
        "People": ["playerID"],
        "Teams": ["yearID,teamID"],
        **{name: [PLAYER, TEAM] for name in ("AllstarFull", "Batting", "Pitching", "Salaries")},
    },
    "relational/f1": {
        "circuits": ["circuitId"],
        "constructors": ["constructorId"],
        "drivers": ["driverId"],
        "status": ["statusId"],
        "races": ["raceId", "circuitId>circuits"],
        "results": ["resultId", RACE, DRIVER, MAKER, "statusId>status"],
        "qualifying": ["qualifyId", RACE, DRIVER, MAKER],
        "driver_standings": ["driverStandingsId", RACE, DRIVER],
        "constructor_standings": ["constructorStandingsId", RACE, MAKER],
        "constructor_results": ["constructorResultsId", RACE, MAKER],
    },
    "movielens/raw/ml-latest-small": {
        "movies": ["movieId"],
        "users": ["userId"],
        "ratings": ["userId>users", "movieId>movies"],
    },
}


def keys_and_links(file):
    """Each table's key and links, in the form of `DATABASES`."""
    found = {}
    for name, table in yaml.compose(file.read_text()).value[0][1].value:
        entries = {key.value: value for key, value in table.value}
        links = entries["links"].value if "links" in entries else []
        found[name.value] = {joined(entries["key"])} if "key" in entries else set()
        found[name.value] |= {f"{joined(column)}>{target.value}" for column, target in links}
    return found


def joined(node):
    return node.value if isinstance(node.value, str) else ",".join(part.value for part in node.value)


@pytest.mark.parametrize("database", DATABASES)
def test_real_databases(data_dir, tmp_path, database):
    distgp.schema(data_dir / database, out=tmp_path / "schema.yaml")
    found = keys_and_links(tmp_path / "schema.yaml")
    assert {name: found[name] for name in DATABASES[database]} == {
        name: set(own) for name, own in DATABASES[database].items()
    }


@pytest.fixture
def export(tmp_path):
    (tmp_path / "export").mkdir()
    return shop.tables(60)


def draft(folder, tables):
    for name, table in tables.items():
        table.to_csv(folder / f"export/{name}.csv", index=False)
    distgp.schema(folder / "export", out=folder / "schema.yaml")
    return (folder / "schema.yaml").read_text()


def test_doubts_are_marked_and_the_draft_still_shards(tmp_path, export):
    customers, orders = export["customers"], export["orders"]
    customers["invited_by"] = customers.id[::-1].to_numpy()
    customers["last_seen"] = customers.id.map(orders.groupby("customer").placed.max())
    orders.loc[0, "customer"] = "deleted"
    text = draft(tmp_path, export)
    assert re.search(r"invited_by: customers +# CHECK", text) and re.search(r"unknown: skip +# CHECK", text)
    assert yaml.safe_load(text)["tables"]["customers"]["types"]["last_seen"] == "ignore"
    store = distgp.shard(schema=tmp_path / "schema.yaml", out=tmp_path / "store", workers=1)
    links = {relation["name"]: relation["links"] for relation in distgp.info(store)["relations"]}
    assert links == {"invited_by": len(customers), "customer": len(orders) - 1, "sku": len(orders)}


def test_a_draft_does_not_settle_the_time_of_events_by_ignoring_it(tmp_path, export):
    export["orders"] = export["orders"].rename(columns={"placed": "closed_at"})
    assert re.search("# closed_at +# CHECK", draft(tmp_path, export))
    with pytest.raises(InputError, match="closed_at"):
        distgp.shard(schema=tmp_path / "schema.yaml", out=tmp_path / "store", workers=1)


def test_counts_are_no_links_and_the_earliest_date_is_the_time(tmp_path, export):
    export["rooms"] = pd.DataFrame({"id": range(1, 9), "size": 20})
    orders = export["orders"]
    export["orders"] = orders.assign(num_rooms=orders.amount, placed=orders.placed + 9 * shop.DAY, begun=orders.placed)
    drafted = yaml.safe_load(draft(tmp_path, export))["tables"]["orders"]
    assert (drafted["time"], drafted["types"]["num_rooms"]) == ("begun", "number")


def test_two_spellings_of_an_unlisted_id_make_one_table(tmp_path, export):
    clicks, calls = pd.DataFrame({"user_id": [*range(300)] * 2}), pd.DataFrame({"userId": [*range(200, 500)] * 2})
    draft(tmp_path, {"clicks": clicks.assign(pages=2), "calls": calls.assign(minutes=3)})
    store = distgp.shard(schema=tmp_path / "schema.yaml", out=tmp_path / "store", workers=1)
    assert sorted(distgp.to_pyg(store)["users"].id) == list(range(500))


def test_names_and_cells_stay_text(tmp_path, export):
    odd = {"no": "a\nb: c", "size: cm # or inch": 3.5, "2024": "[x"}
    export["products"] = export["products"].assign(**odd)
    assert yaml.safe_load(draft(tmp_path, export))["tables"]["products"]["types"].keys() == {"price", *odd}


def test_an_edited_schema_is_not_overwritten(tmp_path, export):
    (tmp_path / "schema.yaml").write_text("my edits")
    with pytest.raises(InputError, match="--overwrite"):
        draft(tmp_path, export)
    assert (tmp_path / "schema.yaml").read_text() == "my edits"
