fn main() {
    let built = concat!(env!("CARGO_MANIFEST_DIR"), "/../build-ninja");
    println!("cargo::rustc-link-search={built}\ncargo::rustc-link-arg=-Wl,-rpath,{built}");
}
