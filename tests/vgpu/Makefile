# Builds the stand-in. The vgpu script runs this for you.
PYTHON ?= python3
# The headers come with torch's own dependencies, and with nvidia-cuda-crt and nvidia-cuda-cccl.
NVIDIA := $(shell $(PYTHON) -c "import nvidia; print(*nvidia.__path__)")
INCLUDES := $(wildcard $(addsuffix /*/include,$(NVIDIA)))
CXXFLAGS += -std=c++20 -O1 -fPIC -Wall -MMD $(addprefix -isystem ,$(INCLUDES))
OBJECTS := $(patsubst src/%.cpp,$(BUILD)/%.o,$(wildcard src/*.cpp))

# torch and pynvml open the driver's libraries by name, so those are links to the same file.
$(BUILD)/libvgpu.so: $(OBJECTS)
	$(CXX) -shared -Wl,-Bsymbolic,--no-undefined -pthread -o $@ $^ -ldl
	ln -sf libvgpu.so $(BUILD)/libcuda.so.1
	ln -sf libvgpu.so $(BUILD)/libnvidia-ml.so.1

$(BUILD)/%.o: src/%.cpp
	@mkdir -p $(BUILD)
	$(CXX) $(CXXFLAGS) -c -o $@ $<

-include $(OBJECTS:.o=.d)
