// Command gobpeer speaks Typha's protocol with Go's own encoding/gob, as a check on Serval's.
//
//	gobpeer server ADDRESS snappy|none   serves fixed content to each client
//	gobpeer client ADDRESS snappy|none   prints what it is sent, up to InSync and one ping
//	gobpeer decode FILE -                prints the updates in a recorded stream from a server
//	gobpeer proxies FILE -               prints the proxy that Go chooses for each setting in a file
package main

import (
	"bufio"
	"encoding/gob"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/golang/snappy"
)

type peer struct {
	conn    net.Conn
	encoder *gob.Encoder
	decoder *gob.Decoder
	flush   func() error
}

func newPeer(conn net.Conn) *peer {
	return &peer{conn, gob.NewEncoder(conn), gob.NewDecoder(conn), func() error { return nil }}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func (p *peer) send(message any) {
	check(p.encoder.Encode(envelope{message}))
	check(p.flush())
}

func (p *peer) receive() any {
	var received envelope
	check(p.decoder.Decode(&received))
	return received.Message
}

// restart starts a fresh stream, as Typha does before and after its snapshot.
func (p *peer) restart(compression string) {
	p.send(decoderRestart{CompressionAlgorithm: compression, Message: "restart"})
	_ = p.receive().(ack)
	p.encoder = gob.NewEncoder(p.conn)
	if compression == "snappy" {
		writer := snappy.NewBufferedWriter(p.conn)
		p.encoder, p.flush = gob.NewEncoder(writer), writer.Flush
	}
}

func serve(p *peer, compression string) {
	hello := p.receive().(clientHello)
	if !hello.SupportsModernPolicyKeys || !slices.Contains(hello.SupportedCompressionAlgorithms, "snappy") {
		log.Fatalf("unexpected hello: %+v", hello)
	}
	p.send(serverHello{SupportsNodeResourceUpdates: true, SyncerType: hello.SyncerType, Future: fromTheFuture()})
	p.restart(compression)
	extra := fromTheFuture()
	extra.Any = 1
	p.send(kvs{[]update{
		{Key: "/string", Value: []byte("1"), Revision: "41", V3ResourceVersion: "42", TTL: -time.Second},
		{Key: "/nil", Value: []byte("2"), Future: &extra},
		{Key: "/number", Value: []byte("3"), Revision: uint64(1) << 63},
		{Key: "/struct", Value: []byte("4"), Revision: nested{[]int{1}}},
		{Key: "/large", Value: []byte(strings.Repeat("0123456789", 20000)), Revision: 1.5},
		{Key: "/invalid", UpdateType: 1},
		{Key: "/deleted", Value: []byte("5"), UpdateType: 1},
	}})
	p.restart(compression)
	p.send(syncStatus{})
	p.send(kvs{[]update{{Key: "/deleted", UpdateType: 3}}})
	p.send(syncStatus{2})
	// A zone whose offset is not whole minutes takes the second form of a time.
	sent := time.Now().In(time.FixedZone("odd", 3601))
	p.send(ping{sent})
	if answer := p.receive().(pong); !answer.PingTimestamp.Equal(sent) {
		log.Fatalf("sent %v, got %v", sent, answer.PingTimestamp)
	}
	fmt.Println("pong")
	_, _ = io.Copy(io.Discard, p.conn)
}

func follow(p *peer, compression string) {
	p.send(clientHello{
		Hostname: "go", SupportsModernPolicyKeys: true, SupportsDecoderRestart: true, Future: fromTheFuture(),
		SupportedCompressionAlgorithms: []string{"from-the-future", compression},
	})
	hello := p.receive().(serverHello)
	fmt.Println("hello", hello.SyncerType, hello.SupportsNodeResourceUpdates)
	for inSync, pinged := false, false; !inSync || !pinged; {
		switch message := p.receive().(type) {
		case decoderRestart:
			fmt.Println("restart", message.CompressionAlgorithm)
			p.decoder = gob.NewDecoder(snappy.NewReader(p.conn))
			p.send(ack{})
		case kvs:
			for _, kv := range message.KVs {
				fmt.Printf("%d %s %d:%.10s %T(%v) %q %v\n", kv.UpdateType, kv.Key, len(kv.Value), kv.Value,
					kv.Revision, kv.Revision, kv.V3ResourceVersion, kv.TTL)
			}
		case syncStatus:
			fmt.Println("status", message.SyncStatus)
			inSync = message.SyncStatus == 2
		case ping:
			if time.Since(message.Timestamp).Abs() > time.Hour {
				log.Fatalf("a ping from %v", message.Timestamp)
			}
			p.send(pong{PingTimestamp: message.Timestamp})
			pinged = true
		}
	}
}

func decode(path string) {
	file, err := os.Open(path)
	check(err)
	// gob does not read ahead of a buffered reader, so a restart loses nothing.
	stream := bufio.NewReader(file)
	for decoder := gob.NewDecoder(stream); ; {
		var received envelope
		if err := decoder.Decode(&received); err != io.EOF {
			check(err)
		} else {
			return
		}
		switch message := received.Message.(type) {
		case decoderRestart:
			decoder = gob.NewDecoder(bufio.NewReaderSize(snappy.NewReader(stream), 1<<16))
		case kvs:
			for _, kv := range message.KVs {
				fmt.Printf("%d %s %s\n", kv.UpdateType, kv.Key, kv.Value)
			}
		case syncStatus:
			fmt.Println("status", message.SyncStatus)
		}
	}
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: gobpeer server|client ADDRESS snappy|none, or gobpeer decode|proxies FILE -")
	}
	if os.Args[1] == "proxies" {
		chooseProxies(os.Args[2])
		return
	}
	if os.Args[1] == "decode" {
		decode(os.Args[2])
		return
	}
	compression := strings.TrimPrefix(os.Args[3], "none")
	if os.Args[1] == "client" {
		conn, err := net.Dial("tcp", os.Args[2])
		check(err)
		follow(newPeer(conn), compression)
		return
	}
	listener, err := net.Listen("tcp", os.Args[2])
	check(err)
	for {
		conn, err := listener.Accept()
		check(err)
		go serve(newPeer(conn), compression)
	}
}
