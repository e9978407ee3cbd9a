cmake_minimum_required(VERSION 3.20)
project(moe_jax LANGUAGES NONE)

# Without a compiler the package installs all the same, and runs its XLA versions.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: moe-jax will have no native CPU kernels.")
  return()
endif()
enable_language(CXX)
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR CMAKE_CXX_BYTE_ORDER STREQUAL BIG_ENDIAN)
  message(WARNING "The native CPU kernels need GCC or Clang and a little-endian processor.")
  return()
endif()

# XLA refuses a library built on newer FFI headers than its own, so pyproject.toml and the Makefile
# both supply the oldest supported jaxlib.
if(NOT XLA_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
    OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(XLA_INCLUDE_DIR "${jaxlib_dir}/include")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS moe_jax/native/src/*.cc)

# An older compiler or assembler builds the library without the sets whose instructions it lacks.
include(CheckCXXSourceCompiles)
function(require_instruction set instruction)
  check_cxx_source_compiles("int main() { asm(\"${instruction}\"); }" assembles_${set})
  if(NOT assembles_${set})
    list(FILTER sources EXCLUDE REGEX "/isa/${set}[.]cc$")
    set(sources ${sources} PARENT_SCOPE)
  endif()
endfunction()
require_instruction(avx_vnni "{vex} vpdpbusd %ymm0, %ymm1, %ymm2")
require_instruction(avx512_vnni "vpdpbusd %zmm0, %zmm1, %zmm2")
require_instruction(avx512_bf16 "vdpbf16ps %zmm0, %zmm1, %zmm2")
require_instruction(amx "tdpbf16ps %tmm0, %tmm1, %tmm2")

add_library(moe_jax_native MODULE ${sources})
set_target_properties(moe_jax_native PROPERTIES
  PREFIX lib SUFFIX .so CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(moe_jax_native SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
# Quantization must round as the reference does, so fused multiply-adds are only ever explicit.
target_compile_options(moe_jax_native PRIVATE -ffp-contract=off -Wall -Wextra)

# For tests: software takes the place of the x86 instructions that are newer than AVX2.
if(MOE_MODELS AND CMAKE_SYSTEM_PROCESSOR MATCHES x86_64)
  set(models tests/native/models/instructions.cc)
  target_sources(moe_jax_native PRIVATE ${models})
  set_source_files_properties(${models} PROPERTIES COMPILE_OPTIONS "-O3")
  target_include_directories(moe_jax_native PRIVATE tests/native)
  target_compile_definitions(moe_jax_native PRIVATE MOE_MODELS)
  target_compile_options(moe_jax_native PRIVATE -Wno-psabi)
endif()

install(TARGETS moe_jax_native LIBRARY DESTINATION moe_jax/native)
