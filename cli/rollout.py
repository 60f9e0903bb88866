"""`thinwire rollout`."""

from pathlib import Path

import click

from thinwire.cli import jobs
from thinwire.cli.console import PATH, option, result, thinwire_command
from thinwire.operators.errors import UserError


@thinwire_command
@click.argument("bundle", type=PATH, required=False)
@option("--key", type=PATH, help="The private key to sign with.")
@option("--new-key", type=PATH, help="Only write a new private key here, and its .pub beside it.")
@jobs.site_options("Offer it to this site.")
@option("--all", "everywhere", is_flag=True, help="Offer it to every site.")
@option("--back", is_flag=True, help="Offer the bundle from before the latest rollout instead.")
@option("--mqtt", metavar="URL", help="The broker that devices use.")
@option("--kafka", metavar="HOST:PORT", help="Kafka's brokers.")
def command(
    bundle: Path | None,
    key: Path | None,
    new_key: Path | None,
    site: tuple[str, ...],
    sites: Path | None,
    everywhere: bool,
    back: bool,
    mqtt: str | None,
    kafka: str | None,
) -> None:
    """Offer a signed BUNDLE to running devices, at chosen sites or at all, or roll back."""
    if new_key:
        from thinwire.transport.offers import make_key

        public = make_key(new_key)
        text = f"Wrote {new_key}. Keep it secret, and start devices with --trust {public}."
        result({"key": new_key, "public_key": public}, text)
        return
    if not (bundle and key and mqtt and kafka):
        raise UserError("expected BUNDLE, --key, --mqtt and --kafka. --new-key FILE makes a key.")
    chosen = jobs.sites_of(site, sites)
    if bool(chosen) == everywhere:
        raise UserError("expected either sites, with --site or --sites, or --all.")
    from thinwire.flows.rollout import rollout

    done = rollout(bundle, key=key, mqtt=mqtt, kafka=kafka, sites=chosen or None, back=back)
    where = "every site" if everywhere else ", ".join(chosen[:10]) + ", ..." * (len(chosen) > 10)
    result(
        done,
        f"Offered bundle {done['bundle']} to {where}, as generation {done['generation']}. "
        "`thinwire status` shows who runs it.",
    )
