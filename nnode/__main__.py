from nnode.cli import console

console()
