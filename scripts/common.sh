# shellcheck shell=bash
# Sourced by the other scripts: moves to the repository's root, and installs what is missing.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
PATH=$HOME/.cargo/bin:$PATH:/usr/sbin:/sbin:$target/tools/usr/bin:$target/tools/usr/sbin
PATH=$PATH:$target/tools/usr/lib/openvswitch-switch

# Goes before a command that needs root.
as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)

update_package_lists() {
    [ -n "${lists_updated:-}" ] || "${as_root[@]}" apt-get update -qq
    lists_updated=1
}

# need PROGRAM:PACKAGE... installs the Debian package of each program that is missing.
# A library is named by the absolute path of one of its files.
need() {
    local pair missing=()
    for pair in "$@"; do
        command -v "${pair%:*}" >/dev/null || [[ $pair = /* && -e ${pair%:*} ]] || missing+=("${pair#*:}")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "installing ${missing[*]}" >&2
    update_package_lists
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# unpack PROGRAM PACKAGE... is for servers: installing one would also start it as a service.
unpack() {
    command -v "$1" >/dev/null && return
    echo "unpacking $1 into $target/tools" >&2
    shift
    update_package_lists
    mkdir -p "$target/tools"
    (
        cd "$target/tools" || exit
        apt-get download -qq "$@"
        for package in *.deb; do dpkg -x "$package" . && rm "$package"; done
    )
}

need_servers() {
    # xmllint brings the libraries that the PostgreSQL server needs beyond its client's.
    need sqlite3:sqlite3 redis-cli:redis-tools psql:postgresql-client xmllint:libxml2-utils
    unpack etcd etcd-server
    unpack etcdctl etcd-client
    unpack redis-server redis-server redis-tools
    local version
    version=$(psql --version | sed 's/[^0-9]*\([0-9]*\).*/\1/')
    PATH=$PATH:/usr/lib/postgresql/$version/bin:$target/tools/usr/lib/postgresql/$version/bin
    unpack initdb "postgresql-$version"
}

# What the cluster examples need beyond need_servers. ZooKeeper's library holds its server, but no service.
need_clusters() {
    need /usr/bin/python3:python3 /usr/lib/python3/dist-packages/kazoo:python3-kazoo \
        java:default-jre-headless /usr/share/java/zookeeper.jar:libzookeeper-java
    unpack nats-server nats-server
}

# An unpacked package brings no libraries.
need_open_vswitch() {
    local library
    for library in libbpf1 libcap-ng0 libnuma1 libssl3 libunbound8 libxdp1; do
        need "/usr/share/doc/$library:$library"
    done
    need ethtool:ethtool
    unpack ovs-vswitchd openvswitch-switch openvswitch-common
}

# The releases whose bugs examples/etcd-lost-put and examples/pysyncobj are about. It takes micromamba.
need_old_releases() {
    need pip3:python3-pip
    [ -d "$target/tools/etcd-3.4.3" ] || micromamba create -y -q -p "$target/tools/etcd-3.4.3" -c conda-forge etcd=3.4.3
    [ -d "$target/tools/pysyncobj-0.3.15" ] || pip3 install -q --target "$target/tools/pysyncobj-0.3.15" pysyncobj==0.3.15
}

# from_conda NAME PACKAGE PROGRAM puts a program that Debian lacks on the PATH, as NAME. It takes micromamba.
from_conda() {
    [ -x "$target/tools/$2/bin/$3" ] || micromamba create -y -q -p "$target/tools/$2" -c conda-forge "$2"
    mkdir -p "$target/tools/usr/bin"
    ln -sf "$target/tools/$2/bin/$3" "$target/tools/usr/bin/$1"
}

need_mongodb() {
    from_conda mongod mongodb mongod
}

need_slurm() {
    unpack slurmctld-wlm slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 liblua5.1-0 libmunge2
}

need_java() {
    need javac:default-jdk-headless /usr/share/java/byteman.jar:libbyteman-java
}

# compile_java_agent FOLDER
compile_java_agent() {
    javac --release 17 -Xlint:all -Werror -g:none -cp /usr/share/java/byteman.jar -d "$1" inspector-app/java/*.java
}

build_zoo() {
    need_java
    need /usr/bin/pytest-3:python3-pytest
    need make:make g++:g++ go:golang-go
    make --silent --jobs "$(nproc)" -C examples/zoo OUT="$target/zoo"
}

# Debian's own Rust is older than the code needs.
need_rust() {
    need cc:build-essential
    local wanted present
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    present=$(rustc --version 2>/dev/null | cut -d' ' -f2) || true
    printf '%s\n' "$wanted" "${present:-0}" | sort --check=quiet --version-sort && return
    echo "installing Rust with rustup, since $wanted or later is needed" >&2
    need curl:curl update-ca-certificates:ca-certificates
    curl --proto '=https' -fsS https://sh.rustup.rs | sh -s -- -y --no-modify-path
    hash -r
}

# For the checks of the report's script. Debian's own Node.js is too old.
need_node() {
    command -v npm >/dev/null || { echo "install Node.js 26 or later, with npm" >&2; exit 1; }
    [ node_modules/.package-lock.json -nt package-lock.json ] || npm ci --no-audit --no-fund --loglevel=error
}

# Like `cargo`, which builds as the user, but tests and benchmarks run through scripts/contained.
cargo_contained() {
    cargo --config "target.'cfg(unix)'.runner = ['$PWD/scripts/contained']" "$@"
}
