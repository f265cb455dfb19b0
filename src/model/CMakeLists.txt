hr_room(model SOURCES assistant.c audio.c blocks.c gemma4.c llama.c mtp.c network.c qwen35.c qwen4exp.c
                      tower.c vision.c USES hr_backend)
