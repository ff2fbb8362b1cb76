from pgmlang.ui.cli import main

main(prog_name="pgmlang")
