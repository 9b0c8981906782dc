fn main() {
    let agent = format!("{}/agent.o", std::env::var("OUT_DIR").unwrap());
    let arguments = ["-fPIC", "-x", "c", "-c", "agent.h", "-o", &agent];
    assert!(std::process::Command::new("cc").args(arguments).status().unwrap().success());
    println!("cargo:rustc-link-arg={agent}");
    println!("cargo:rustc-link-arg=-lc");
    println!("cargo:rustc-link-search={}/lib", std::env::var("LIBTORCH_PATH").unwrap());
    println!("cargo:rustc-link-lib=torch_cpu");
}
