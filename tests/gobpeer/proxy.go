package main

import (
	"encoding/json"
	"net/url"
	"os"

	"golang.org/x/net/http/httpproxy"
)

type setting struct {
	Proxy, NoProxy, Server string
}

// choice has no scheme if the connection goes direct.
type choice struct {
	Scheme, Host, Port string
	Credentials        [][]byte
}

// chooseProxies prints what net/http would use for each of the settings in a JSON file.
func chooseProxies(path string) {
	text, err := os.ReadFile(path)
	check(err)
	var settings []setting
	check(json.Unmarshal(text, &settings))
	choices := make([]choice, len(settings))
	for i, given := range settings {
		server, err := url.Parse(given.Server)
		check(err)
		proxy, err := (&httpproxy.Config{HTTPSProxy: given.Proxy, NoProxy: given.NoProxy}).ProxyFunc()(server)
		check(err)
		if proxy == nil {
			continue
		}
		choices[i] = choice{Scheme: proxy.Scheme, Host: proxy.Hostname(), Port: proxy.Port()}
		if proxy.User != nil {
			password, _ := proxy.User.Password()
			choices[i].Credentials = [][]byte{[]byte(proxy.User.Username()), []byte(password)}
		}
	}
	check(json.NewEncoder(os.Stdout).Encode(choices))
}
