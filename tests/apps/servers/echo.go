// Echoes one connection, or with a second argument is a client that copies its input and output.
// Go makes its own system calls, so no preload reaches it.
package main

import (
	"io"
	"log"
	"net"
	"os"
)

func client(address string) {
	peer, err := net.Dial("tcp", address)
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		io.Copy(peer, os.Stdin)
		peer.(*net.TCPConn).CloseWrite()
	}()
	io.Copy(os.Stdout, peer)
}

func main() {
	if len(os.Args) > 2 {
		client("127.0.0.1:" + os.Args[1])
		return
	}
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
