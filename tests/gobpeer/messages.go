package main

import (
	"encoding/gob"
	"time"
)

// The fields are in another order than Typha's, and some are from an imagined later version,
// because gob matches by name and skips what it does not know.

type envelope struct{ Message any }

type future struct {
	Labels map[string][]float64
	Grid   [2]complex128
	Next   *future
	Any    any
	When   time.Time
}

type clientHello struct {
	Future                         future
	SupportsModernPolicyKeys       bool
	SupportedCompressionAlgorithms []string
	SupportsDecoderRestart         bool
	SyncerType                     string
	Version, Info, Hostname        string
	ClientConnID                   uint64
}

type serverHello struct {
	SupportsNodeResourceUpdates bool
	Future                      future
	SyncerType, Version         string
	ServerConnID                uint64
}

type update struct {
	UpdateType        uint8
	Revision          any
	Future            *future
	TTL               time.Duration
	V3ResourceVersion string
	Value             []byte
	Key               string
}

type (
	decoderRestart struct{ CompressionAlgorithm, Message string }
	ack            struct{}
	syncStatus     struct{ SyncStatus uint8 }
	ping           struct{ Timestamp time.Time }
	pong           struct{ PongTimestamp, PingTimestamp time.Time }
	kvs            struct{ KVs []update }
	// A type that a stream first meets inside an interface that is inside another.
	nested struct{ Parts []int }
)

func init() {
	const prefix = "github.com/projectcalico/typha/pkg/syncproto.Msg"
	for name, value := range map[string]any{
		"ClientHello": clientHello{}, "ServerHello": serverHello{}, "DecoderRestart": decoderRestart{}, "ACK": ack{},
		"SyncStatus": syncStatus{}, "Ping": ping{}, "Pong": pong{}, "KVs": kvs{},
	} {
		gob.RegisterName(prefix+name, value)
	}
	gob.Register(nested{})
}

func fromTheFuture() future {
	return future{
		Labels: map[string][]float64{"a": {1.5, -2}},
		Grid:   [2]complex128{1i, 2},
		Next:   &future{Any: "text"},
		Any:    nested{Parts: []int{-1, 300}},
		When:   time.Now(),
	}
}
