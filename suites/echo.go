// Echoes one connection. Go makes its own system calls, so no preload reaches it.
package main

import (
	"io"
	"log"
	"net"
	"os"
)

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:"+os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	peer, err := listener.Accept()
	if err == nil {
		_, err = io.Copy(peer, peer)
	}
	if err != nil {
		log.Fatal(err)
	}
}
