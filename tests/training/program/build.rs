fn main() {
    println!("cargo:rustc-link-search={}/lib", std::env::var("LIBTORCH_PATH").unwrap());
    println!("cargo:rustc-link-lib=torch_cpu");
}
