# For work on the C++ kernels. `pip install .` builds them without any of this.
PYTHON ?= python3
OLDEST_JAXLIB := $(shell grep -o 'jaxlib==[0-9.]*' pyproject.toml)
HEADERS := build/$(subst ==,-,$(OLDEST_JAXLIB))
LIBRARY := libmoe_jax_native.so
CONFIGURE := cmake -S . --log-level=WARNING -DXLA_INCLUDE_DIR=$(abspath $(HEADERS))/jaxlib/include
JOBS := $(shell getconf _NPROCESSORS_ONLN)
MAKEFLAGS += --no-print-directory

.PHONY: native asan

# Builds the library into the checkout. Renaming it into place spares processes that have it loaded.
native: $(HEADERS)
	$(CONFIGURE) -B build/native -DCMAKE_BUILD_TYPE=Release
	cmake --build build/native --parallel $(JOBS)
	cp build/native/$(LIBRARY) moe_jax/native/new-$(LIBRARY)
	mv moe_jax/native/new-$(LIBRARY) moe_jax/native/$(LIBRARY)

# Runs the kernel tests under AddressSanitizer, with GCC's runtime. Python itself is not
# instrumented, so the runtime is preloaded, and the C++ library with it for its exceptions.
# Checks are calls: inline, in the unrolled tiles, they take GCC ten times as long to compile.
# The x86 sets beyond AVX2 run on the software models in tests/native/models, whatever the processor.
ASAN := -fsanitize=address -fno-sanitize-address-use-after-scope \
	--param asan-instrumentation-with-call-threshold=0
asan: $(HEADERS)
	$(CONFIGURE) -B build/asan -DMOE_MODELS=ON -DCMAKE_CXX_FLAGS="-O1 -g1 $(ASAN)"
	cmake --build build/asan --parallel $(JOBS)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 \
	MOE_JAX_NATIVE_LIBRARY=$(abspath build/asan/$(LIBRARY)) \
	$(PYTHON) -m pytest -q --capture=sys tests/native

$(HEADERS):
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --target $@ $(OLDEST_JAXLIB)
