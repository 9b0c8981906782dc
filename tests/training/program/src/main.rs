//! The same stand-in as train.cpp.
use std::ffi::c_void;

type Tensor = *mut c_void;

extern "C" {
    fn run_agent(result: *const u8) -> i32;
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

fn main() {
    let result = format!("rust:{}\0", square(include_str!("../value").trim().parse().unwrap()));
    std::process::exit(unsafe { run_agent(result.as_ptr()) })
}
