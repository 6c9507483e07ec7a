"""Files of a model on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from autotune.checkpoints.catalog import catalog_names
from autotune.errors import AutotuneError, first_line, near_names

REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)


@dataclass(frozen=True)
class HubFiles:
    repository: str
    revision: str | None = None

    def cached(self, name: str) -> object:
        """A path, None if the Hub has yet to be asked, or a marker if it said that there is no such file."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.repository, name, revision=self.revision)

    def pinned(self, path: Path) -> "HubFiles":
        """The files of the commit that `path` came from, so that weights and config belong together."""
        return HubFiles(self.repository, path.parent.name)

    def get(self, name: str, essential: bool = True, refresh: bool = False) -> Path | None:
        """None where the repository has no such file, or, for one that is not `essential`, cannot be reached."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        near = near_names(self.repository.partition("/")[2], catalog_names())
        offline = f"size the catalog's {near[0]}" if near else "give a folder or a config.json"
        try:
            if (known := self.cached(name)) is not None and not refresh:
                return Path(known) if isinstance(known, str) else None
            if known is None and name == "config.json":  # With no network the download retries for half a minute.
                get_hf_file_metadata(hf_hub_url(self.repository, name, revision=self.revision))
            return Path(hf_hub_download(self.repository, name, revision=self.revision))
        except errors.GatedRepoError as error:
            raise AutotuneError(
                f"{self.repository} is gated; accept its licence at https://huggingface.co/{self.repository} and run "
                f"`hf auth login`, or {offline}."
            ) from error
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
            at = f" at {self.revision}" if self.revision else ""
            raise AutotuneError(
                f"There is no folder or Hub model {self.repository}{at}; check the name, run `hf auth login` if it "
                f"is private, or {offline}."
            ) from error
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The Hub's client lets its transport's errors through, whichever that is.
            if not essential and isinstance(error, errors.LocalEntryNotFoundError):
                return None
            raise AutotuneError(
                f"Cannot download {name} of {self.repository} ({first_line(error.__cause__ or error)[:120]}); "
                f"check the name, the network and HF_HUB_OFFLINE, or {offline}."
            ) from error
