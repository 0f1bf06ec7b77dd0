"""Locates Kafka, OPA and Java, and downloads any that is missing into the user's cache directory."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import platformdirs
from packaging.version import Version

from gateline.core.errors import UnavailableError

KAFKA_VERSION = "4.2.2"
"""4.3 and 4.4 can lose a commit when a broker crashes (KAFKA-20734)."""
OPA_VERSION = "1.23.3"
"""Earlier releases compare some floats wrongly, or miss some matches of `glob.match`."""
JAVA_VERSION = "25"
_GO_VERSION = "1.26"
"""The oldest Go release that builds OPA_VERSION."""
_MAVEN_VERSION = "3.9"
"""The latest release on conda-forge."""
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>gateline</groupId><artifactId>broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-api</artifactId><version>2.0.20</version></dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>2.0.20</version>
    </dependency>
  </dependencies>
</project>
"""
_COPY_DEPENDENCIES_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"
_VERSION_OUTPUT = re.compile(r'(?:version "|^Version: |Apache Maven |go version go|^v)(\d+(?:\.\d+)*)', re.M)


def get_cache_directory() -> Path:
    return Path(os.environ.get("GATELINE_CACHE") or platformdirs.user_cache_dir("gateline")).resolve()


def ensure_opa() -> Path:
    """The `opa` on PATH if it is OPA_VERSION or later, else one built from source into the cache."""
    return (
        _find_installed("opa", "version", OPA_VERSION)
        or _ensure_cached(f"opa-{OPA_VERSION}", _build_opa) / "opa"
    )


def ensure_java() -> Path:
    """The `java` in JAVA_HOME or on PATH if it is JAVA_VERSION or later, else conda-forge's."""
    java_home = os.environ.get("JAVA_HOME")
    return (
        (_find_installed(f"{java_home}/bin/java", "-version", JAVA_VERSION) if java_home else None)
        or _find_installed("java", "-version", JAVA_VERSION)
        or _ensure_conda_package("Java", f"openjdk {JAVA_VERSION}.*") / "lib/jvm/bin/java"
    )


def ensure_kafka_classpath() -> str:
    """The value of Java's `-cp` that runs the broker."""
    directory = _ensure_cached(f"kafka-{KAFKA_VERSION}", _fetch_kafka)
    return os.pathsep.join(map(str, sorted(directory.glob("jars/*.jar"))))


def ensure_aot_cache(create_cache: Callable[[Path], None]) -> Path:
    """The JVM's cache of Kafka's loaded classes. `create_cache` writes it once for each build of Java."""
    java = ensure_java().resolve()
    java_id = zlib.crc32(f"{java} {_query_version(str(java), '-version')}".encode())
    name = f"kafka-{KAFKA_VERSION}-classes-{java_id:08x}"
    return _ensure_cached(name, lambda directory: create_cache(directory / "kafka.aot")) / "kafka.aot"


def _find_installed(program: str, version_flag: str, min_version: str) -> Path | None:
    executable = shutil.which(program)
    return (
        Path(executable).absolute()
        if executable and _query_version(executable, version_flag) >= Version(min_version)
        else None
    )


@functools.cache
def _query_version(program: str, flag: str) -> Version:
    result = subprocess.run([program, flag], capture_output=True, text=True, errors="replace")
    match = _VERSION_OUTPUT.search(result.stdout + result.stderr)
    return Version(match[1] if match and result.returncode == 0 else "0")


def _ensure_cached(name: str, populate: Callable[[Path], None]) -> Path:
    """Return the cache directory `name`, running `populate` once. A partial earlier attempt is deleted."""
    directory = get_cache_directory() / name
    completion_marker = directory / ".complete"
    if completion_marker.exists():
        return directory
    from filelock import FileLock  # Slow to import, and a warm cache needs no lock.

    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.parent / f"{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir(exist_ok=True)
                populate(directory)
                completion_marker.touch()
    except OSError as error:
        raise UnavailableError(
            f"cannot populate {directory}: {error}. Set GATELINE_CACHE to use another directory"
        ) from error
    return directory


def _ensure_conda_package(title: str, spec: str) -> Path:
    name = spec.removesuffix(".*").replace(" ", "-")
    return _ensure_cached(
        name, lambda prefix: _install_conda_package(title, spec, prefix, get_cache_directory() / "conda")
    )


def _install_conda_package(title: str, spec: str, prefix: Path, download_directory: Path) -> None:
    command = [sys.executable, "-m", "gateline.programs.conda", spec, str(prefix), str(download_directory)]
    _run_with_progress(f"{title} from conda-forge", command)


def _build_opa(output_directory: Path) -> None:
    """conda-forge's OPA is too old, and Debian has none."""
    print(
        f"No opa {OPA_VERSION} or later is on PATH. Building it with Go, once, takes a few minutes.",
        file=sys.stderr,
    )
    # Go's caches reach 1 GB, so they are temporary unless the user has set GOCACHE or GOMODCACHE.
    with tempfile.TemporaryDirectory(dir=output_directory) as temporary_directory:
        build_directory = Path(temporary_directory)
        env = {
            "GOCACHE": str(build_directory / "cache"),
            "GOMODCACHE": str(build_directory / "modules"),
            **{name: value for name, value in os.environ.items() if name not in ("GOOS", "GOARCH")},
            "GOPATH": str(build_directory / "path"),
            "GOBIN": str(output_directory),
            "CGO_ENABLED": "0",
        }
        if not (go := _find_installed("go", "version", _GO_VERSION)):
            prefix = build_directory / "go"
            _install_conda_package("Go", f"go-nocgo >={_GO_VERSION}", prefix, build_directory / "conda")
            go = prefix / "bin/go"
            env.pop("GOROOT", None)
        module = f"github.com/open-policy-agent/opa@v{OPA_VERSION}"
        command = [str(go), "install", "-v", "-modcacherw", "-ldflags=-s -w", module]
        _run_with_progress(f"OPA {OPA_VERSION} with Go", command, env, temporary_directory)


def _fetch_kafka(directory: Path) -> None:
    maven = (
        _find_installed("mvn", "--version", _MAVEN_VERSION)
        or _ensure_conda_package("Maven", f"maven {_MAVEN_VERSION}.*") / "bin/mvn"
    )
    java_path = ensure_java().resolve()
    # Maven is a script that finds Java by JAVA_HOME, or else on PATH.
    env = {**os.environ, "PATH": f"{java_path.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
    env.pop("JAVA_HOME", None)
    if (java_path.parent.parent / "release").exists():
        env["JAVA_HOME"] = str(java_path.parent.parent)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        pom = Path(temporary_directory, "pom.xml")
        pom.write_text(_POM)
        if java_path.is_relative_to(get_cache_directory()):
            env["MAVEN_OPTS"] = (
                f"{_create_system_trust_store(Path(temporary_directory))} {env.get('MAVEN_OPTS', '')}"
            )
        options = ["--batch-mode", "--strict-checksums", "-DincludeScope=runtime", "-DoutputDirectory=jars"]
        _run_with_progress(
            f"Kafka {KAFKA_VERSION} with Maven",
            [str(maven), "-f", str(pom), *options, _COPY_DEPENDENCIES_GOAL],
            env,
            temporary_directory,
        )
        Path(temporary_directory, "jars").rename(directory / "jars")


def _create_system_trust_store(temporary_directory: Path) -> str:
    """Write the system's CA certificates to a Java trust store, and return the JVM option that selects it.

    A downloaded Java trusts only public CAs, and not the CA of a corporate proxy or mirror.
    """
    import ssl

    from cryptography import x509
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.serialization import pkcs12

    if not (system_certificates := ssl.create_default_context().get_ca_certs(binary_form=True)):
        return ""
    with warnings.catch_warnings(action="ignore"):  # Some old root CAs have nonconforming serial numbers.
        certificates = [
            pkcs12.PKCS12Certificate(x509.load_der_x509_certificate(der), None) for der in system_certificates
        ]
        trust_store = pkcs12.serialize_java_truststore(certificates, serialization.NoEncryption())
    (temporary_directory / "trust.p12").write_bytes(trust_store)
    # A relative path: Maven runs in this directory, and would split a path that contains a space.
    return "-Djavax.net.ssl.trustStore=trust.p12"


def _run_with_progress(
    title: str, command: Sequence[str], env: Mapping[str, str] | None = None, cwd: str | None = None
) -> None:
    # Imported lazily, because a warm cache needs no progress display.
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    last_lines: deque[str] = deque(maxlen=12)
    columns = (
        SpinnerColumn(finished_text="✓"),
        TextColumn("Fetching {task.description}, once", markup=False),
        TimeElapsedColumn(),
        TextColumn("{task.completed} steps", style="dim"),
    )
    with (
        Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress,
        subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        task = progress.add_task(title, total=None)
        for line in process.stdout or ():
            last_lines.append(line)
            progress.advance(task)
        if process.wait():
            raise UnavailableError(f"could not fetch {title}:\n{''.join(last_lines).rstrip()}")
        progress.update(task, total=0)
