hr_room(model SOURCES assistant.c blocks.c gemma4.c llama.c mtp.c network.c qwen35.c qwen4exp.c USES hr_backend)
