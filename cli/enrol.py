"""`thinwire enrol`."""

from pathlib import Path
from typing import Any

import click

from thinwire.cli.console import NAME, PATH, option, result, thinwire_command


@thinwire_command
@click.argument("bundle", type=PATH)
@option("-o", "--output", "folder", type=PATH, required=True, help="The enrolment's folder.")
@option("--site", "names", type=NAME, multiple=True, help="A site to add. Can be repeated.")
@option("--sites", "listing", type=PATH, help="A file of sites to add, one a line.")
@option("--per-site", is_flag=True, help="One credential for a process that serves a whole site.")
@option("--revoke", type=NAME, multiple=True, metavar="SITE", help="A site to remove.")
@option("--reissue", multiple=True, metavar="USER", help="Replace a secret: SITE/NODE, or a job.")
@option("--host", "hosts", multiple=True, help="The broker's name or address. [default: localhost]")
@option("--port", type=click.IntRange(1, 65_535), help="The broker's port. [default: 8883]")
@option("--listen", metavar="ADDRESS", help="The one address for the broker to listen on.")
@option("--certificates", is_flag=True, help="Issue client certificates, not passwords.")
@option("--rollouts", is_flag=True, help="Also let nodes take part in rollouts.")
@option("--mosquitto", metavar="any|2.0", help="With 2.0, a very large fleet loads sooner on it.")
@option("--ca", type=PATH, help="The certificate of your own authority.")
@option("--ca-key", type=PATH, help="Its key, to sign with.")
@option("--server-cert", type=PATH, help="Your own certificate for the broker, with its chain.")
@option("--server-key", type=PATH, help="Its key.")
@option("--broker-dir", type=PATH, help="Where the broker's files will be, if you move them.")
def command(
    bundle: Path,
    folder: Path,
    names: tuple[str, ...],
    listing: Path | None,
    per_site: bool,
    revoke: tuple[str, ...],
    reissue: tuple[str, ...],
    **settings: Any,
) -> None:
    """Issue credentials for sites, and a Mosquitto configuration that admits only them.

    BUNDLE may also be a pipeline file. Run it again on the same folder to add or revoke sites:
    the other credentials and the broker's settings stay as they are.
    """
    from thinwire.bundle.bundle import load_bundle
    from thinwire.bundle.pipeline import load_pipeline
    from thinwire.infra.enrol import enrol
    from thinwire.infra.enrolment.site_list import read_sites

    is_pipeline = bundle.suffix.lower() == ".toml"
    pipeline = load_pipeline(bundle) if is_pipeline else load_bundle(bundle).pipeline
    sites = [*names, *(read_sites(listing, pipeline.recording.site) if listing else ())]
    given = {name: value for name, value in settings.items() if value}
    done = enrol(
        pipeline, folder, sites, per_site=per_site, revoke=revoke, reissue=reissue, **given
    )
    counts = {"issued": len(done.issued), "kept": done.kept, "revoked": done.revoked}
    result(
        {"mqtt": done.url, "sites": done.sites, **counts, "config": done.config},
        f"Sites on {done.url}: {done.sites}. Credentials: "
        f"{', '.join(f'{count} {what}' for what, count in counts.items())}.\n"
        f"  Give each node its own file from {folder / 'sites'}, and each job its own from "
        f"{folder / 'jobs'}.\n"
        f"  Start or restart the broker: mosquitto -c {done.config}",
    )
