//! The same stand-in as train.cpp.
use std::ffi::c_void;
use std::io::{Read, Write};

type Tensor = *mut c_void;

extern "C" {
    fn aoti_torch_dtype_float32() -> i32;
    fn aoti_torch_device_type_cpu() -> i32;
    fn aoti_torch_mm_out(out: Tensor, left: Tensor, right: Tensor) -> i32;
    fn aoti_torch_create_tensor_from_blob(
        data: *mut f32, dimensions: i64, sizes: *const i64, strides: *const i64, offset: i64,
        dtype: i32, device: i32, index: i32, tensor: *mut Tensor,
    ) -> i32;
}

fn square(value: f32) -> f32 {
    let (mut cells, ones) = ([value, 0.0], [1i64, 1]);
    let base = cells.as_mut_ptr();
    unsafe {
        let [input, output] = [base, base.add(1)].map(|data| {
            let (mut tensor, dtype, cpu) = (std::ptr::null_mut(), aoti_torch_dtype_float32(), aoti_torch_device_type_cpu());
            aoti_torch_create_tensor_from_blob(data, 2, ones.as_ptr(), ones.as_ptr(), 0, dtype, cpu, 0, &mut tensor);
            tensor
        });
        aoti_torch_mm_out(output, input, input);
        *base.add(1)
    }
}

fn main() -> std::io::Result<()> {
    if std::env::var("FLODL_INTERNAL_MODEL_SIG_PROBE").is_ok() {
        println!("flodl-model-sig: {:064}", 7);
        return Ok(());
    }
    let hex = std::env::var("FLODL_INTERNAL_AGENT_JSON").unwrap();
    let byte = |at: usize| u8::from_str_radix(&hex[at..at + 2], 16).unwrap() as char;
    let json: String = (0..hex.len()).step_by(2).map(byte).collect();
    let rest = json.split("\"controller_port\":").nth(1).unwrap();
    let port: u16 = rest.split([',', '}']).next().unwrap().trim().parse().unwrap();
    let mut link = std::net::TcpStream::connect(("127.0.0.1", port))?;
    writeln!(link, "JOIN {hex} rust:{}", square(include_str!("../value").trim().parse().unwrap()))?;
    link.read_exact(&mut [0])
}
